name: Set up Casemate
description: Installs Casemate and Pulumi, and logs in to Google Cloud with no key.
inputs:
  requirement:
    description: What pip installs, such as `casemate[cloud] @ git+URL@COMMIT`. Never a bare name.
    required: true
  provider:
    description: The workload identity provider.
    required: true
  account:
    description: The service account to act as.
    required: true
runs:
  using: composite
  steps:
    - uses: actions/setup-python@6d4fd22b20465ccc0f7354476588e8df7c9ca0e0 # v7.1.0
      with:
        python-version: "@PYTHON_VERSION@"
    - shell: bash
      env:
        REQUIREMENT: ${{ inputs.requirement }}
      run: pip install "${REQUIREMENT:?set the repository variable CASEMATE_REQUIREMENT}"
    - uses: pulumi/actions@0ce33695f880624d4f27bd6db25e680c7df4d551 # v7.2.0
      with:
        pulumi-version: "3.259.0"
    - uses: google-github-actions/auth@9f7340860df7cdfaba9f643d21e26ff0024a5e77 # v3.1.0
      with:
        workload_identity_provider: ${{ inputs.provider }}
        service_account: ${{ inputs.account }}
    - uses: google-github-actions/setup-gcloud@aa5489c8933f4cc7a4f7d45035b3b1440c9c10db # v3.0.1

name: Triage advisories
on:
  schedule:
    - cron: "23 5 * * *"
  workflow_dispatch:
permissions:
  contents: read

jobs:
  triage:
    if: vars.CASEMATE_REQUIREMENT != ''
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@3d3c42e5aac5ba805825da76410c181273ba90b1 # v7.0.1
        with:
          persist-credentials: false
      - uses: actions/setup-python@6d4fd22b20465ccc0f7354476588e8df7c9ca0e0 # v7.1.0
        with:
          python-version: "@PYTHON_VERSION@"
      - env:
          REQUIREMENT: ${{ vars.CASEMATE_REQUIREMENT }}
        run: pip install "$REQUIREMENT"
      - name: Let Nix build the guest kernel
        run: |
          sudo apt-get update
          sudo apt-get install --yes nix-bin debian-archive-keyring
          sudo sysctl kernel.apparmor_restrict_unprivileged_userns=0
      # A cache is saved only by a job that passes, so the verdict is left to the next job.
      - uses: actions/cache@55cc8345863c7cc4c66a329aec7e433d2d1c52a9 # v6.1.0
        with:
          path: ~/.local/share/casemate/cache
          key: casemate-triage-${{ vars.CASEMATE_REQUIREMENT }}-${{ hashFiles('policies/locks/*') }}
      - run: casemate cve update
      - id: triage
        run: |
          status=0
          casemate cve triage --all >report 2>&1 || status=$?
          cat report
          sed 's/^/    /' report >>"$GITHUB_STEP_SUMMARY"
          echo "status=$status" >>"$GITHUB_OUTPUT"
      # For `casemate report`. GitHub keeps it for the repository's retention period.
      - uses: actions/upload-artifact@cf430e030ddbb5b0abf93d22962f4752f3646cd9 # v7.0.2
        with:
          name: triage-${{ github.run_id }}-${{ github.run_attempt }}
          path: ~/.local/share/casemate/triage-runs
    outputs:
      status: ${{ steps.triage.outputs.status }}

  verdict:
    needs: triage
    runs-on: ubuntu-24.04
    steps:
      - name: Fail if a fix is overdue, or the triage did not run
        env:
          STATUS: ${{ needs.triage.outputs.status }}
        run: exit "$STATUS"

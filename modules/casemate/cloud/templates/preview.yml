name: Preview tenants
on: pull_request
permissions:
  contents: read
  id-token: write

jobs:
  changes:
    # Until `casemate cloud org` has run, there is nothing to log in to.
    if: vars.GCP_IDENTITY_PROVIDER != ''
    runs-on: ubuntu-24.04
    outputs:
      tenants: ${{ steps.changed.outputs.tenants }}
    steps:
      - uses: actions/checkout@3d3c42e5aac5ba805825da76410c181273ba90b1 # v7.0.1
        with:
          persist-credentials: false
          fetch-depth: 0
      - uses: ./.github/actions/casemate
        with:
          requirement: ${{ vars.CASEMATE_REQUIREMENT }}
          provider: ${{ vars.GCP_IDENTITY_PROVIDER }}
          account: ${{ vars.GCP_PREVIEW_ACCOUNT }}
      - run: casemate check
      - id: changed
        env:
          since: ${{ github.event.pull_request.base.sha }}
        run: |
          tenants=$(casemate cloud changed --since "$since" --json | jq -c .)
          echo "tenants=$tenants" >>"$GITHUB_OUTPUT"

  stacks:
    # It fails while a stack has no tenant file, and holds up no other tenant.
    if: vars.GCP_IDENTITY_PROVIDER != ''
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@3d3c42e5aac5ba805825da76410c181273ba90b1 # v7.0.1
        with:
          persist-credentials: false
      - uses: ./.github/actions/casemate
        with:
          requirement: ${{ vars.CASEMATE_REQUIREMENT }}
          provider: ${{ vars.GCP_IDENTITY_PROVIDER }}
          account: ${{ vars.GCP_PREVIEW_ACCOUNT }}
      - run: casemate cloud stacks

  preview:
    needs: changes
    if: needs.changes.outputs.tenants != '[]'
    runs-on: ubuntu-24.04
    strategy:
      fail-fast: false
      max-parallel: 8
      matrix:
        tenant: ${{ fromJSON(needs.changes.outputs.tenants) }}
    env:
      TENANT: ${{ matrix.tenant }}
    steps:
      - uses: actions/checkout@3d3c42e5aac5ba805825da76410c181273ba90b1 # v7.0.1
        with:
          persist-credentials: false
      - uses: ./.github/actions/casemate
        with:
          requirement: ${{ vars.CASEMATE_REQUIREMENT }}
          provider: ${{ vars.GCP_IDENTITY_PROVIDER }}
          account: ${{ vars.GCP_PREVIEW_ACCOUNT }}
      - run: casemate up "$TENANT" --dry

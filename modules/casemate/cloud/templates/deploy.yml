name: Deploy tenants
on:
  push:
    branches: [main]
  workflow_dispatch:
concurrency: casemate-deploy
permissions:
  actions: read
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
          GH_TOKEN: ${{ github.token }}
        run: |
          # Only a run that worked says what is deployed. After any other, take every tenant.
          since=$(gh run list --workflow casemate-deploy.yml --branch main --status completed \
            --limit 1 --json conclusion,headSha --jq '.[] | select(.conclusion == "success").headSha')
          [ "$GITHUB_EVENT_NAME" = push ] || since=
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

  deploy:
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
          account: ${{ vars.GCP_DEPLOY_ACCOUNT }}
      - uses: actions/cache@55cc8345863c7cc4c66a329aec7e433d2d1c52a9 # v6.1.0
        with:
          path: ~/.local/share/casemate/cache
          key: casemate-${{ vars.CASEMATE_REQUIREMENT }}
      - name: Let Nix build the guest images
        run: |
          sudo apt-get update
          sudo apt-get install --yes nix-bin debian-archive-keyring
          sudo sysctl kernel.apparmor_restrict_unprivileged_userns=0
      - name: Refuse any commit but the head of main
        # A re-run of an old commit would sign its policy and revoked keys with a higher serial.
        env:
          GH_TOKEN: ${{ github.token }}
        run: |
          head=$(gh api "repos/$GITHUB_REPOSITORY/git/ref/heads/main" --jq .object.sha)
          if [ "$head" != "$GITHUB_SHA" ]; then
            echo "::error::main has moved on to $head. Run this workflow there."
            exit 1
          fi
      - run: casemate up "$TENANT" --yes

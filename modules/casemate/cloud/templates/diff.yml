name: Explain the policy change
on:
  pull_request:
    paths: ["policies/**"]
permissions:
  contents: read
  pull-requests: write

jobs:
  diff:
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@3d3c42e5aac5ba805825da76410c181273ba90b1 # v7.0.1
        with:
          persist-credentials: false
          # A merge of the pull request, whose first parent is the branch that it would join.
          fetch-depth: 2
      - uses: actions/setup-python@6d4fd22b20465ccc0f7354476588e8df7c9ca0e0 # v7.1.0
        with:
          python-version: "@PYTHON_VERSION@"
      - env:
          REQUIREMENT: ${{ vars.CASEMATE_REQUIREMENT }}
        run: pip install "${REQUIREMENT:?set the repository variable CASEMATE_REQUIREMENT}"
      - name: Compare
        run: |
          git worktree add --detach "$RUNNER_TEMP/old" HEAD^1
          mkdir -p "$RUNNER_TEMP/old/policies"
          casemate diff "$RUNNER_TEMP/old/policies" policies --markdown >"$RUNNER_TEMP/diff.md" || [ $? = 1 ]
          test -s "$RUNNER_TEMP/diff.md"
          cat "$RUNNER_TEMP/diff.md" >>"$GITHUB_STEP_SUMMARY"
      - name: Comment
        # A fork's token cannot write. Its result is in the run's summary.
        if: github.event.pull_request.head.repo.full_name == github.repository
        env:
          GH_TOKEN: ${{ github.token }}
          NUMBER: ${{ github.event.pull_request.number }}
        run: gh pr comment "$NUMBER" --body-file "$RUNNER_TEMP/diff.md" --edit-last --create-if-none

name: Benchmark the pull request

on:
  pull_request:
    paths: ["fused/**", "benchmarks/**", "asv.conf.json"]

permissions: {}

concurrency:
  group: benchmarks-${{ github.event.pull_request.number }}
  cancel-in-progress: true

jobs:
  # Runs the pull request's code, so it can only read.
  compare:
    runs-on: ubuntu-latest
    timeout-minutes: 45
    permissions:
      contents: read
    outputs:
      written: ${{ steps.summary.outputs.written }}
    steps:
      # HEAD is the pull request merged into its base, and the base is its first parent.
      - uses: actions/checkout@v5
        with:
          fetch-depth: 2
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
          cache: pip
      - run: pip install --constraint constraints.txt .
      - run: fused compare HEAD^1 HEAD --budget 20m --format markdown >"$RUNNER_TEMP/comparison.md"
      - name: Show the comparison
        id: summary
        if: ${{ !cancelled() }}
        run: |
          if [ -s "$RUNNER_TEMP/comparison.md" ]; then
            cat "$RUNNER_TEMP/comparison.md" >>"$GITHUB_STEP_SUMMARY"
            echo written=true >>"$GITHUB_OUTPUT"
          fi
      - uses: actions/upload-artifact@v4
        if: ${{ !cancelled() && steps.summary.outputs.written }}
        with:
          name: comparison
          path: ${{ runner.temp }}/comparison.md
          retention-days: 7

  # Can write, so it checks nothing out. A fork's token cannot comment, and it gets the job summary.
  comment:
    needs: compare
    if: >-
      !cancelled() && needs.compare.outputs.written &&
      github.event.pull_request.head.repo.full_name == github.repository
    runs-on: ubuntu-latest
    timeout-minutes: 5
    permissions:
      pull-requests: write
    steps:
      - uses: actions/download-artifact@v5
        with:
          name: comparison
      - name: Post it, or update the last one
        env:
          GH_TOKEN: ${{ github.token }}
          GH_REPO: ${{ github.repository }}
          NUMBER: ${{ github.event.pull_request.number }}
        # A comment holds 65,536 characters, and the changes come first.
        run: head -c 60000 comparison.md | gh pr comment "$NUMBER" --edit-last --create-if-none --body-file -

# Gates each pull request against the commit it would be merged into. To use it in your own
# repository, copy it and change the "Install" step and GATE_FLAGS.
name: gate

on: pull_request

permissions:
  contents: read

concurrency:
  group: gate-${{ github.event.pull_request.number }}
  cancel-in-progress: true

env:
  GATE_FLAGS: --size smoke -b micropllm -b detector/train/tuned

jobs:
  gate:
    runs-on: ubuntu-latest
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0 # acceptances are read from the pull request's commit messages
          persist-credentials: false
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - name: Install
        # In your repository: pip install . "git+<the URL of stepbench's repository>"
        run: |
          ./noxw --list
          echo "$PWD/.venv/bin" >> "$GITHUB_PATH"
      - name: Gate
        # HEAD is the merge that GitHub prepared and HEAD^1 its target, so no branch name or commit
        # subject ever reaches the shell.
        run: |
          read -ra flags <<< "$GATE_FLAGS"
          out="$RUNNER_TEMP/gate"
          code=0
          stepbench gate 'HEAD^1' HEAD "${flags[@]}" \
            --json "$out/gate.json" --html "$out/gate.html" --markdown "$out/gate.md" || code=$?
          if [ -f "$out/gate.md" ]; then cat "$out/gate.md" >> "$GITHUB_STEP_SUMMARY"; fi
          exit "$code"
      - uses: actions/upload-artifact@v4
        if: always()
        with:
          name: gate
          path: ${{ runner.temp }}/gate

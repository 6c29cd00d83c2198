# Adds each merge to the branch `results` and publishes the site. See docs/history.md for the set-up.
name: history

on:
  push:
    branches: [main]
  workflow_dispatch:

# One run at a time. A run that is dropped from the queue is made up for by the next.
concurrency: history

permissions: {}

jobs:
  measure:
    # Timings need the same quiet machine each time.
    runs-on: ${{ vars.STEPBENCH_RUNNER || 'ubuntu-latest' }}
    timeout-minutes: 300
    permissions:
      contents: write
    outputs:
      built: ${{ steps.upload.outcome }}
    env:
      MACHINE: ${{ vars.STEPBENCH_RUNNER || 'ubuntu-latest' }}
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0
          clean: false # keeps .venv on a runner of your own
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - uses: actions/setup-node@v4
        with:
          node-version: 20

      - name: Check out the results
        id: results
        run: |
          rm -rf .asv/results
          git worktree prune
          if git show-ref --quiet --verify refs/remotes/origin/results; then
            start=origin/results
          else
            start=$(git -c user.name=stepbench -c user.email=stepbench@invalid \
              commit-tree -m "Start the history" "$(git mktree </dev/null)")
          fi
          git worktree add --detach .asv/results "$start"

      - name: Measure
        run: |
          # Everything since the history began, of which only what is missing is measured.
          test -s .asv/results/start || git rev-parse HEAD >.asv/results/start
          ./noxw -s history -- "$(git rev-parse "$(cat .asv/results/start)^")..HEAD" --machine "$MACHINE"

      - name: Push the results
        # Also after a failed commit, which is on record, and after a time-out.
        if: ${{ always() && steps.results.outcome == 'success' }}
        working-directory: .asv/results
        run: |
          git add --all
          git diff --cached --quiet ||
            git -c user.name=stepbench -c user.email=stepbench@invalid commit -m "Measure $GITHUB_SHA"
          git push origin HEAD:refs/heads/results

      - name: Build the site
        id: site
        if: ${{ !cancelled() }}
        run: ./noxw -s site -- --out .asv/html
      - uses: actions/upload-pages-artifact@v3
        id: upload
        if: ${{ !cancelled() && steps.site.outcome == 'success' }}
        with:
          path: .asv/html

  publish:
    needs: measure
    if: ${{ !cancelled() && needs.measure.outputs.built == 'success' }}
    runs-on: ubuntu-latest
    permissions:
      pages: write
      id-token: write
    environment:
      name: github-pages
      url: ${{ steps.deploy.outputs.page_url }}
    steps:
      - uses: actions/deploy-pages@v4
        id: deploy

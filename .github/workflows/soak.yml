name: Soak
on:
  schedule:
    - cron: "17 2 * * *"
  workflow_dispatch:
permissions:
  contents: read
jobs:
  fuzz:
    runs-on: ubuntu-latest
    timeout-minutes: 180
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - run: make soak
      # With no --seed, each night has a fresh one, which the report gives.
      - if: ${{ !cancelled() }}
        run: .venv/bin/hybridcheck fuzz --budget 90m --jobs 4 --html reports/soak.html --json reports/soak.json
      - if: always()
        uses: actions/upload-artifact@v6
        with:
          name: soak-reports
          path: |
            reports/
            .hybridcheck/failures/
          include-hidden-files: true

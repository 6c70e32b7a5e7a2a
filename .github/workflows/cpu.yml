name: CPU
on:
  pull_request:
  push:
    branches: [main]
permissions:
  contents: read
jobs:
  verify:
    runs-on: ubuntu-latest
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - run: make lint test test-cuda-model
      - run: make verify REPORTS=reports
      - if: always()
        uses: actions/upload-artifact@v6
        with:
          name: cpu-reports
          path: |
            reports/
            .hybridcheck/failures/
          include-hidden-files: true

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
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: make lint test
      - run: make verify REPORTS=reports
      - if: always()
        uses: actions/upload-artifact@v4
        with:
          name: cpu-reports
          path: |
            reports/
            .hybridcheck/failures/
          include-hidden-files: true

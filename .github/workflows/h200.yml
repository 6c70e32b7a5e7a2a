# Only those who can push to this repository can start this. A fork's pull request could add a trigger to its own copy,
# so also restrict the runner group to this workflow on main, in the organisation's settings.
name: H200
on:
  push:
    branches: [main]
  workflow_dispatch:
permissions:
  contents: read
jobs:
  verify-gpu:
    runs-on:
      group: h200
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - run: make verify-gpu REPORTS=reports
      - if: always()
        uses: actions/upload-artifact@v6
        with:
          name: h200-reports
          path: |
            reports/
            .hybridcheck/failures/
          include-hidden-files: true

# Converts the models that have changed on every push, and fails if a result computes something else.
# Copy it to .github/workflows/, and set the repository variable MCONV_GIT_URL.
name: models
on: [push, pull_request]

jobs:
  convert:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v4
        with:
          lfs: true
      - uses: actions/setup-python@v5
        with:
          python-version: "3.13"
      - run: pip install "git+$MCONV_GIT_URL"
        env:
          MCONV_GIT_URL: ${{ vars.MCONV_GIT_URL }}
      - uses: actions/cache@v4
        with:
          path: build/zoo
          key: zoo-${{ github.sha }}
          restore-keys: zoo-
      - run: mconv batch models --to onnx --out build/zoo --options zoo.toml --junit build/zoo.xml
      - uses: actions/upload-artifact@v4
        if: always()
        with:
          name: models
          path: build

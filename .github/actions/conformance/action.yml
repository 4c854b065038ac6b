name: vllm-conformance
description: Installs the suite, runs one command that writes to runs/ci, and keeps the results whatever the verdict.
inputs:
  run:
    description: The command. It is a script, so pass values from outside through the environment.
    required: true
runs:
  using: composite
  steps:
    - shell: bash
      run: |
        python3 -m venv "$RUNNER_TEMP/conformance"
        "$RUNNER_TEMP/conformance/bin/pip" install --quiet ".[reference]"
        echo "$RUNNER_TEMP/conformance/bin" >> "$GITHUB_PATH"
    - shell: bash
      run: ${{ inputs.run }}
    - if: always()
      shell: bash
      run: find runs/ci -maxdepth 2 -name summary.md -not -path 'runs/ci/from/*' -not -path 'runs/ci/to/*' -exec cat {} + >> "$GITHUB_STEP_SUMMARY"
    - if: always()
      uses: actions/upload-artifact@v4
      with:
        name: conformance-${{ github.job }}
        path: runs/ci

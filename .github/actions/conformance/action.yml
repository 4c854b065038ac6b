name: vllm-conformance
description: Installs the suite, runs one command that writes to runs/ci, and keeps the results whatever the verdict.
inputs:
  run:
    description: The command. It is a script, so pass values from outside through the environment.
    required: true
  nights:
    description: >-
      For a matrix that runs on a schedule: how many of this job's runs the runner keeps, for the trend.
      By default it keeps none and makes no trend.
    default: ""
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
    - name: Show the summary
      if: always()
      shell: bash
      run: |
        if [[ -f runs/ci/summary.md ]]; then
          cat runs/ci/summary.md
        else
          echo "## This run left no results"
          echo "The job's log says why. Anything below is about earlier nights."
        fi >> "$GITHUB_STEP_SUMMARY"
    - name: Keep this night, and make the trend
      if: always() && inputs.nights != ''
      shell: bash
      env:
        KEEP: ${{ inputs.nights }}
      # The checkout is cleaned before each job, so the history lies outside it. A trend reads only these two files.
      run: |
        if [[ ! $KEEP =~ ^[1-9][0-9]*$ ]]; then
          echo "The number of nights to keep must be a whole number above 0." >&2
          exit 2
        fi
        history="${CONFORMANCE_HISTORY:-$HOME/.local/state/vllm-conformance}/$GITHUB_REPOSITORY/$GITHUB_JOB"
        if [[ -f runs/ci/matrix.json ]]; then
          tonight="$history/night-$(date -u +%Y%m%dT%H%M%SZ)-$GITHUB_RUN_ID"
          mkdir -p "$tonight"
          tonight=$(realpath "$tonight")
          (cd runs/ci && find . -maxdepth 2 \( -name matrix.json -o -name report.json \) -exec cp -p --parents -t "$tonight" {} +)
        fi
        shopt -s nullglob
        nights=("$history"/night-*)
        while (( ${#nights[@]} > KEEP )); do
          rm -r -- "${nights[0]}"
          nights=("${nights[@]:1}")
        done
        if (( ${#nights[@]} )); then
          vllm-conformance trend --out runs/trend "${nights[@]}"
          { echo; cat runs/trend/summary.md; } >> "$GITHUB_STEP_SUMMARY"
        fi
    - if: always() && inputs.nights != ''
      uses: actions/upload-artifact@v4
      with:
        name: trend-${{ github.job }}
        path: runs/trend
    - if: always()
      uses: actions/upload-artifact@v4
      with:
        name: conformance-${{ github.job }}
        path: runs/ci

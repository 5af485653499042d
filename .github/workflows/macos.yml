# What Linux cannot show: that Apple's compilers accept the kernels and the Swift host.
name: macOS

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

jobs:
  metal:
    strategy:
      fail-fast: false
      matrix:
        runner: [macos-15, macos-26]
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
      - uses: oven-sh/setup-bun@v2
        with:
          bun-version-file: package.json
      - run: bun install --frozen-lockfile

      - name: Compile the kernels with Apple's compiler
        run: |
          xcrun -sdk macosx metal --version || xcodebuild -downloadComponent MetalToolchain
          for library in simdgroup simdgroup_trits simdgroup_kv8; do
            bun tools/native/metal.ts "$library" > "$RUNNER_TEMP/$library.metal"
            xcrun -sdk macosx metal -std=metal3.0 -fno-fast-math -mmacosx-version-min=14.0 \
              "$RUNNER_TEMP/$library.metal" -o "$RUNNER_TEMP/$library.metallib"
          done

      - name: Compile the kernels on tensor ops
        if: matrix.runner == 'macos-26'
        run: |
          for library in tensor tensor_trits; do
            bun tools/native/metal.ts "$library" > "$RUNNER_TEMP/$library.metal"
            xcrun -sdk macosx metal -std=metal4.0 -fno-fast-math -mmacosx-version-min=26.2 \
              "$RUNNER_TEMP/$library.metal" -o "$RUNNER_TEMP/$library.metallib"
          done

      - name: Build the dylib and the executables
        run: bun tools/build.ts --require metal

      # A hosted runner's virtual GPU may lack SIMD-group matrices. Any other failure fails the job.
      - name: Check the kernels on the GPU
        shell: bash
        env:
          MTL_DEBUG_LAYER: "1"
        run: |
          if ./mlxfast doctor --backend metal 2>&1 | tee "$RUNNER_TEMP/doctor.txt"; then exit 0; fi
          grep -Eq 'need an M1 or later|reach no Metal device|apple7: false' "$RUNNER_TEMP/doctor.txt"
          echo "::warning::This runner's GPU cannot run the kernels, so the tests skip Metal."

      - name: Test
        run: tools/test.sh

name: Tools
description: Installs what `cargo xtask` does not fetch for itself

runs:
  using: composite
  steps:
    - uses: mamba-org/setup-micromamba@v2
      with:
        init-shell: none
        micromamba-binary-path: ${{ runner.temp }}/bin/micromamba
    - shell: bash
      run: |
        echo "$RUNNER_TEMP/bin" >> "$GITHUB_PATH"
        if [ "$(id -u)" = 0 ]; then root=(); else root=(sudo); fi
        "${root[@]}" apt-get update -qq
        "${root[@]}" apt-get install -y -qq debootstrap debian-archive-keyring python3-pip python3-venv

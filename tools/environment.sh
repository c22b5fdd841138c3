# Sourced by the other scripts, with $root set to the checkout.

# install FOLDER PIP-ARGUMENT...: makes the virtual environment if need be, and installs into it.
# Sets $bin to the folder of its programs.
install() {
    folder=$1
    shift
    if [ ! -f "$folder/pyvenv.cfg" ]; then
        python=${PYTHON:-python3}
        "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))' || {
            echo "mmbpe needs Python 3.11 or newer. Set PYTHON to one." >&2
            exit 1
        }
        "$python" -m venv "$folder"
    fi
    bin=$folder/bin
    [ -d "$bin" ] || bin=$folder/Scripts
    echo "Installing $* into $folder" >&2
    "$bin/python" -m pip install --quiet --disable-pip-version-check "$@"
}

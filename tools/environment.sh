# Sourced by the other scripts, with $root set to the checkout.

# Modules are compiled when they are first imported, and must not be again by every process.
unset PYTHONDONTWRITEBYTECODE

# environment FOLDER: makes the virtual environment if need be. Sets $bin to its programs' folder.
environment() {
    folder=$1
    if [ ! -f "$folder/pyvenv.cfg" ]; then
        python=${PYTHON:-python3}
        "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))' || {
            echo "mmbpe needs Python 3.11 or newer. Set PYTHON to one." >&2
            exit 1
        }
        echo "Making the environment $folder" >&2
        "$python" -m venv "$folder"
    fi
    bin=$folder/bin
    [ -d "$bin" ] || bin=$folder/Scripts
}

# install FOLDER PIP-ARGUMENT...: installs other packages into an environment.
install() {
    environment "$1"
    shift
    echo "Installing $* into $folder" >&2
    "$bin/python" -m pip install --quiet --disable-pip-version-check "$@"
}

# develop FOLDER [EXTRA]: makes an environment run this checkout, doing only what is out of date.
develop() {
    environment "$1"
    shift
    "$bin/python" "$root/tools/develop.py" "$@"
}

"""The programs that are measured. Each runs in the environment of one tool."""

"""Jobs around a command: what the system counts of it, and fetching its input."""

import subprocess
from pathlib import Path

from bench.jobs.common import Answer


def bytes_read(command: list[str]) -> Answer:
    """Linux adds the count of a child, with those of its own children, to whoever waits for it."""
    before = _read_so_far()
    subprocess.run(command, check=True)
    return {"bytes_read": _read_so_far() - before}


def download(bucket: str, prefix: str, endpoint_url: str, key: str, secret: str) -> Answer:
    """Into the folder `downloaded`, many ranges at once, as `aws s3 cp --recursive` does."""
    import boto3
    from boto3.s3.transfer import TransferConfig, create_transfer_manager

    keys = {"aws_access_key_id": key, "aws_secret_access_key": secret}
    client = boto3.client("s3", endpoint_url=endpoint_url, region_name="us-east-1", **keys)
    (folder := Path("downloaded")).mkdir()
    listed = client.list_objects_v2(Bucket=bucket, Prefix=f"{prefix}/")["Contents"]
    with create_transfer_manager(client, TransferConfig()) as manager:
        names = [each["Key"] for each in listed]
        for each in [manager.download(bucket, n, str(folder / Path(n).name)) for n in names]:
            each.result()
    return {}


def _read_so_far() -> int:
    counts = dict(line.split(": ") for line in Path("/proc/self/io").read_text().splitlines())
    return int(counts["rchar"])

"""boto3, pyarrow and curl transfer identical bytes through a credential."""

import gzip
import random

import pytest

from tests.rigs.s3 import REGION, Bucket, StoredObject, build_range_response

pytestmark = pytest.mark.clients
BUCKET_HOST = f"bucket.s3.{REGION}.amazonaws.com"
KEY = "AKIDEXAMPLE:canary0123456789secret"
CONTENT = random.Random(0).randbytes(20 << 20)


@pytest.fixture(params=[KEY, f"{KEY}:canary-session-token"], ids=["key", "session token"])
def bucket(request, broker_host, start_upstream):
    credential = {"host": BUCKET_HOST, "aws": {"region": REGION, "service": "s3"}}
    broker_host.publish(
        {"host": BUCKET_HOST, "credential": "s3"},
        credentials={"s3": credential},
        secrets={"s3": request.param},
    )
    return Bucket(start_upstream(BUCKET_HOST), request.param)


def test_boto3_uploads_and_downloads_in_parts(bucket, start_sandbox):
    sandbox, compressed = start_sandbox(), gzip.compress(CONTENT, 1)
    (sandbox.home / "source").write_bytes(CONTENT)
    bucket.objects["gzip"] = StoredObject(compressed, ["Content-Encoding: gzip"])
    bucket.objects["empty"] = StoredObject(b"")
    script = """
        import pathlib, boto3, botocore.exceptions
        client = boto3.client("s3")
        client.upload_file("source", "bucket", "plain")
        for key in ("plain", "gzip", "empty"):
            client.download_file("bucket", key, key)
        response = client.get_object(Bucket="bucket", Key="gzip")
        assert response["ChecksumCRC32"]
        pathlib.Path("verified").write_bytes(response["Body"].read())
        response = client.get_object(Bucket="bucket", Key="plain", Range="bytes=100-107")
        print(response["Body"].read().hex())
        try:
            client.get_object(Bucket="bucket", Key="plain", Range=f"bytes={20 << 20}-")
        except botocore.exceptions.ClientError as error:
            print(error.response["Error"]["Code"])
    """
    assert sandbox.run_python(script).stdout.split() == [CONTENT[100:108].hex(), "InvalidRange"]
    assert bucket.objects["plain"].content == CONTENT
    expected = {"plain": CONTENT, "gzip": compressed, "verified": compressed, "empty": b""}
    for name, content in expected.items():
        assert (sandbox.home / name).read_bytes() == content, name


def test_pyarrow_reads_one_column_by_ranges(bucket, start_sandbox):
    sandbox = start_sandbox()
    sandbox.run_python("""
        import random, pyarrow, pyarrow.parquet
        blobs = [random.Random(index).randbytes(2000) for index in range(5000)]
        table = pyarrow.table({"id": range(5000), "blob": blobs})
        pyarrow.parquet.write_table(table, "table.parquet", row_group_size=1000)
    """)
    content = (sandbox.home / "table.parquet").read_bytes()
    bucket.objects["table.parquet"] = StoredObject(content)
    sandbox.run_python(f"""
        import pyarrow.fs, pyarrow.parquet
        s3 = pyarrow.fs.S3FileSystem(region="{REGION}")
        remote = pyarrow.parquet.ParquetFile("bucket/table.parquet", filesystem=s3)
        local = pyarrow.parquet.ParquetFile("table.parquet")
        assert remote.read(["id"]).equals(local.read(["id"]))
        assert remote.read_row_group(3).equals(local.read_row_group(3))
    """)
    assert bucket.sent_byte_count < len(content) // 3


@pytest.mark.parametrize("version", ["--http1.1", "--http2"])
def test_curl_resumes_a_download(broker_host, start_upstream, start_sandbox, version):
    upstream = start_upstream("api.test")
    upstream.routes["/file"] = lambda seen, peer: peer.sendall(build_range_response(seen, CONTENT))
    broker_host.publish(
        {"host": "api.test", "credential": "key"},
        credentials={"key": {"host": "api.test"}},
        secrets={"key": "sk-canary-0123456789"},
    )
    sandbox = start_sandbox()
    (sandbox.home / "file").write_bytes(CONTENT[:7_000_001])
    # The second run finds the file complete.
    for _ in range(2):
        sandbox.run("curl", "-sS", version, "-C", "-", "-O", "https://api.test/file")
        assert (sandbox.home / "file").read_bytes() == CONTENT
    assert upstream.requests[0].header("authorization") == "Bearer sk-canary-0123456789"

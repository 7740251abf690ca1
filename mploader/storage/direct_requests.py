"""Turns a key into an HTTP request, for the protocols whose objects are read without fsspec.

s3fs spends several times the CPU on each request and each byte, and fsspec does not say which
version of an object its bytes are from. obstore is as fast as this, but hangs in a forked child
once the parent has used it. Options that are not understood here leave the reading to fsspec.
"""

from __future__ import annotations

import base64
import functools
import os
import re
import urllib.request
from typing import TYPE_CHECKING, NamedTuple
from urllib.parse import quote, unquote, urlsplit

from mploader.storage.file_systems import S3, Options, connected
from mploader.storage.http_client import Request, StatusError

if TYPE_CHECKING:
    from botocore.credentials import Credentials

_CACHING = {
    "block_size",
    "cache_type",
    "cache_options",
    "skip_instance_cache",
    "use_listings_cache",
}
_S3_OPTIONS = _CACHING | {
    *("anon", "key", "secret", "token", "profile", "endpoint_url", "use_ssl", "requester_pays"),
    *("client_kwargs", "config_kwargs", "default_block_size", "default_cache_type"),
}
_S3_CLIENT_OPTIONS = {"endpoint_url", "region_name"}
_S3_CONFIG_OPTIONS = {"s3", "max_pool_connections"}
_NOT_A_PLAIN_KEY = re.compile(r"/\.\.?(/|$)|\?versionId=|^arn:|^[^/]*$")


class _Bucket(NamedTuple):
    url: str
    region: str


# A forked worker inherits these, and so needs no s3fs client. None leaves a bucket to s3fs.
_buckets: dict[tuple[object, ...], _Bucket | None] = {}


def request_for(protocol: str, options: Options, method: str, key: str) -> Request | None:
    """A request to be sent now, or None if the file system must be asked instead."""
    if protocol in S3:
        return _s3(options, method, key)
    if protocol in ("http", "https"):
        return _web(options, key)
    return _hub(options, key) if protocol == "hf" else None


def _web(options: Options, url: str) -> Request | None:
    if options.keys() - _CACHING - {"headers"}:
        return None
    headers, parts = dict(options.get("headers") or {}), urlsplit(url)
    if parts.username is not None:
        login = unquote(f"{parts.username}:{parts.password or ''}").encode()
        headers["Authorization"] = f"Basic {base64.b64encode(login).decode()}"
        url = url.replace(parts.netloc, parts.netloc.rpartition("@")[2], 1)
    return Request(url, headers)


def _hub(options: Options, key: str) -> Request | None:
    from huggingface_hub import constants, hf_hub_url
    from huggingface_hub.utils import build_hf_headers

    if constants.HF_HUB_OFFLINE or key.startswith("buckets/"):
        return None
    with connected("hf", options) as system:
        found = system.resolve_path(key)
    if not found.path_in_repo or _has_proxy(system.endpoint):
        return None
    url = hf_hub_url(
        found.repo_id,
        found.path_in_repo,
        repo_type=found.repo_type,
        revision=found.revision,
        endpoint=system.endpoint,
    )
    return Request(url, build_hf_headers(token=system.token))


def _s3(options: Options, method: str, key: str) -> Request | None:
    from botocore.auth import S3SigV4Auth
    from botocore.awsrequest import AWSRequest

    if _NOT_A_PLAIN_KEY.search(key) or not (bucket := find_bucket(options, key)):
        return None
    url = bucket.url + quote(key.partition("/")[2])
    headers = {"x-amz-request-payer": "requester"} if options.get("requester_pays") else {}
    if options.get("anon"):
        return Request(url, headers)
    login = (options.get(name) for name in ("key", "secret", "token", "profile"))
    if not (credentials := _credentials(os.getpid(), _aws_variables(), *login)):
        return None
    request = AWSRequest(method, url, headers)
    S3SigV4Auth(credentials.get_frozen_credentials(), "s3", bucket.region).add_auth(request)
    return Request(url, dict(request.headers))


def find_bucket(options: Options, key: str) -> _Bucket | None:
    """Where s3fs would send a request for a key of this bucket. This makes no request."""
    if (name := _bucket_name(options, key)) not in _buckets:
        is_understood = (
            options.keys() <= _S3_OPTIONS
            and set(options.get("client_kwargs") or ()) <= _S3_CLIENT_OPTIONS
            and set(options.get("config_kwargs") or ()) <= _S3_CONFIG_OPTIONS
        )
        _buckets[name] = _locate(options, key) if is_understood else None
    return _buckets[name]


def follow_region(options: Options, key: str, refusal: StatusError) -> bool:
    """Whether S3 refused because the bucket is in another region. Later requests go there."""
    region, bucket = refusal.headers.get("x-amz-bucket-region"), find_bucket(options, key)
    if not region or not bucket or refusal.status not in (301, 307, 400):
        return False
    if region != bucket.region:
        client = (options.get("client_kwargs") or {}) | {"region_name": region}
        _buckets[_bucket_name(options, key)] = _locate(options | {"client_kwargs": client}, key)
    return True


def leave_to_s3fs(options: Options, key: str) -> None:
    """Make no more requests for this key's bucket, which answers s3fs and not us."""
    _buckets[_bucket_name(options, key)] = None


def _bucket_name(options: Options, key: str) -> tuple[object, ...]:
    return repr(options), _aws_variables(), key.partition("/")[0]


def _aws_variables() -> tuple[str | None, ...]:
    names = "ACCESS_KEY_ID", "SESSION_TOKEN", "PROFILE", "ENDPOINT_URL", "ENDPOINT_URL_S3"
    return tuple(os.environ.get(f"AWS_{name}") for name in names)


def _locate(options: Options, key: str) -> _Bucket | None:
    with connected("s3", options) as system:
        url = system.url(f"{key.partition('/')[0]}/key").partition("?")[0].removesuffix("key")
        region, endpoint = system.s3.meta.region_name, system.s3.meta.endpoint_url
    # Signed URLs name AWS's global host, which does not serve every region.
    url = url.replace(".s3.amazonaws.com/", f".{urlsplit(endpoint).netloc}/", 1)
    if _has_proxy(url):
        return None
    return _Bucket(url, "us-east-1" if region in (None, "aws-global") else region)


@functools.cache
def _credentials(
    pid: int,
    variables: object,
    key: str | None,
    secret: str | None,
    token: str | None,
    profile: str | None,
) -> Credentials | None:
    """Return the credentials that s3fs would find.

    They renew themselves, under a lock that no fork may share.
    """
    import botocore.session

    session = botocore.session.Session(profile=profile)
    if key and secret:
        session.set_credentials(key, secret, token)
    return session.get_credentials()


@functools.lru_cache(64)
def _has_proxy(url: str) -> bool:
    parts = urlsplit(url)
    is_set = urllib.request.getproxies().keys() & {parts.scheme, "all"}
    return bool(is_set) and not urllib.request.proxy_bypass(parts.netloc)

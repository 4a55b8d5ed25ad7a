"""A bucket's endpoint: it signs requests as the boto3 client would, and turns S3's refusals into botocore's errors."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import hmac
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple
from urllib.parse import quote, urlencode, urlsplit
from xml.etree import ElementTree

from botocore.auth import S3SigV4Auth
from botocore.exceptions import BotoCoreError, ClientError, HTTPClientError, NoCredentialsError
from botocore.httpsession import ProxyConfiguration, get_cert_path
from botocore.utils import check_dns_name, get_environ_proxies

from gpuyard.aws.clients import Aws, error_code
from gpuyard.aws.errors import is_from_aws
from gpuyard.node.system import NodeError
from gpuyard.node.transfer.messages import CHECKSUM_HEADER, Response, Route, SignedRequest, Source, Target

_METHODS = {
    "GetObject": "GET",
    "HeadObject": "HEAD",
    "PutObject": "PUT",
    "CreateMultipartUpload": "POST",
    "UploadPart": "PUT",
    "CompleteMultipartUpload": "POST",
    "AbortMultipartUpload": "DELETE",
}
# These operations have succeeded only if the answer has this field, whatever its status.
_RESULT_FIELDS = {"CreateMultipartUpload": "UploadId", "CompleteMultipartUpload": "ETag"}
# Besides the statuses in `is_transient`. CompleteMultipartUpload can report the first three with status 200.
_TRANSIENT_CODES = (
    *("InternalError", "ServiceUnavailable", "SlowDown"),
    *("RequestTimeout", "IncompleteBody", "BadDigest", "OperationAborted", "KMS.ThrottlingException"),
    *("ThrottlingException", "ExpiredToken", "TokenRefreshRequired", "RequestTimeTooSkewed"),
)


class Request(NamedTuple):
    """A call of one of S3's operations on an object."""

    operation: str
    key: str
    query: Mapping[str, str] = {}
    headers: Mapping[str, str] = {}
    body: bytes | Source = b""
    target: Target | None = None
    # This is called as soon as the request has succeeded, in the scheduler's thread.
    on_success: Callable[[Response], None] | None = None


class _Signer(S3SigV4Auth):
    """botocore's signer, for a request whose headers are a plain dict. AWSRequest's would triple the time it takes."""

    def payload(self, request: Any) -> str:
        # The SDKs too leave a file's bytes out of the signature. The checksum covers them.
        if isinstance(request.body, Source):
            return "STREAMING-UNSIGNED-PAYLOAD-TRAILER"
        return hashlib.sha256(request.body).hexdigest()

    def headers_to_sign(self, request: Any) -> Any:
        return {name.lower(): value for name, value in request.headers.items()}

    def canonical_headers(self, headers_to_sign: Any) -> str:
        return "\n".join([f"{name}:{' '.join(value.split())}" for name, value in sorted(headers_to_sign.items())])

    def signature(self, string_to_sign: str, request: Any) -> str:
        # botocore derives the key again for each request, which is most of the cost of signing.
        scope = self.credential_scope(request)
        return hmac.digest(_signing_key(self.credentials.secret_key, scope), string_to_sign.encode(), "sha256").hex()


@functools.lru_cache(maxsize=4)
def _signing_key(secret: str, scope: str) -> bytes:
    key = f"AWS4{secret}".encode()
    for part in scope.split("/"):
        key = hmac.digest(key, part.encode(), "sha256")
    return key


def _address_of(url: str) -> tuple[str, int]:
    parts = urlsplit(url)
    return parts.hostname or "", parts.port or (443 if parts.scheme == "https" else 80)


def xml_field(body: bytes, name: str) -> str:
    """Returns the text of a top-level element of an answer, or an empty string if it has none."""
    with contextlib.suppress(ElementTree.ParseError):
        return ElementTree.fromstring(body.strip()).findtext(f"{{*}}{name}", "")
    return ""


def error_in(response: Response, operation: str) -> Exception | None:
    """Returns the error that boto3 would raise for this answer, or None if it is a success."""
    result = _RESULT_FIELDS.get(operation)
    if response.status < 300 and (not result or xml_field(response.body, result)):
        return None
    code = xml_field(response.body, "Code")
    if response.status < 300 and not code:
        return HTTPClientError(error=f"S3's answer to {operation} is incomplete")
    details: Any = {
        "Error": {"Code": code or str(response.status), "Message": xml_field(response.body, "Message")},
        "ResponseMetadata": {"HTTPStatusCode": response.status, "RequestId": xml_field(response.body, "RequestId")},
    }
    return ClientError(details, operation)


def is_transient(error: Exception) -> bool:
    """Whether the same request may succeed later. That includes every failure to connect or to get credentials."""
    if isinstance(error, ClientError):
        status = error.response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0)
        return status in (408, 429, 500, 502, 503, 504) or error_code(error) in _TRANSIENT_CODES
    return isinstance(error, BotoCoreError) or is_from_aws(error)


class Endpoint:
    """Where a bucket is, and how to reach it. All of that comes from the boto3 client and its session."""

    def __init__(self, aws: Aws, bucket: str) -> None:
        self._aws, self._bucket = aws, bucket
        self._move_to(aws.region)

    def _move_to(self, region: str) -> None:
        meta = self._aws.client("s3", region).meta
        url = urlsplit(meta.endpoint_url)
        host = url.netloc.removesuffix(":443" if url.scheme == "https" else ":80")
        if host.endswith((".amazonaws.com", ".amazonaws.com.cn")) and check_dns_name(self._bucket):
            host, path = f"{self._bucket}.{host}", "/"
        else:
            path = f"{url.path.rstrip('/')}/{self._bucket}/"
        origin = f"{url.scheme}://{host}"

        proxies = ProxyConfiguration(meta.config.proxies or get_environ_proxies(meta.endpoint_url))
        proxy, proxy_headers = None, {}
        if proxy_url := proxies.proxy_url_for(origin):
            if (parts := urlsplit(proxy_url)).scheme != "http":
                raise NodeError(f"The proxy {parts.hostname} cannot be used for S3. Give its address with http://.")
            proxy = _address_of(proxy_url)
            proxy_headers = dict(proxies.proxy_headers_for(proxy_url))
        configured = self._aws.session._session.get_config_variable("ca_bundle") or os.environ.get("REQUESTS_CA_BUNDLE")
        ca_bundle = str(Path(configured or str(get_cert_path(True))).absolute()) if url.scheme == "https" else None
        self._location = region, origin, path, Route(_address_of(origin), ca_bundle, proxy, proxy_headers)

    def follow_redirect(self, request: SignedRequest, response: Response) -> bool:
        """Moves to the bucket's region if a refusal names another than the request's, and returns whether it does."""
        region = response.region or xml_field(response.body, "Region")
        if not region or f"/{region}/s3/" in request.headers["Authorization"]:
            return False
        self._move_to(region)
        return True

    def sign(self, request: Request) -> SignedRequest:
        """Signs a request with the session's current credentials, which botocore refreshes before they expire."""
        region, origin, path, route = self._location
        path += quote(request.key, safe="/~")
        if request.query:
            path += "?" + urlencode(request.query, quote_via=quote)
        body, method = request.body, _METHODS[request.operation]
        headers = {"Host": origin.partition("//")[2], **request.headers}
        if isinstance(body, Source):
            headers["Content-Encoding"] = "aws-chunked"
            headers["x-amz-decoded-content-length"] = str(body.length)
            headers["x-amz-trailer"] = CHECKSUM_HEADER
        if (credentials := self._aws.session.get_credentials()) is None:
            raise NoCredentialsError
        unsigned: Any = SimpleNamespace(
            method=method, url=origin + path, params={}, headers=headers, body=body, context={}
        )
        _Signer(credentials.get_frozen_credentials(), "s3", region).add_auth(unsigned)
        return SignedRequest(route, method, path, headers, body, request.target)

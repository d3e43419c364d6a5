"""Creating pyarrow's client for an object store."""

import os
from dataclasses import dataclass, field
from functools import cache
from typing import Any, Self
from urllib.parse import urlparse

_SCHEME_ALIASES = {"s3a": "s3", "s3n": "s3"}  # Hadoop's names


@dataclass(frozen=True)
class ClientConfig:
    """The bucket or container of a URI, and the S3 environment variables, which a task may lack."""

    scheme: str
    authority: str
    region: str | None = None
    endpoint: str | None = None
    access_key: str | None = field(default=None, repr=False)
    secret_key: str | None = field(default=None, repr=False)
    session_token: str | None = field(default=None, repr=False)

    @classmethod
    def from_uri(cls, uri: str) -> Self:
        parsed_uri = urlparse(uri)
        scheme = _SCHEME_ALIASES.get(parsed_uri.scheme, parsed_uri.scheme)
        if scheme != "s3":
            return cls(scheme, parsed_uri.netloc)
        return cls(
            scheme,
            parsed_uri.netloc,
            _get_environment_variable("AWS_REGION", "AWS_DEFAULT_REGION"),
            _get_environment_variable("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL"),
            _get_environment_variable("AWS_ACCESS_KEY_ID"),
            _get_environment_variable("AWS_SECRET_ACCESS_KEY"),
            _get_environment_variable("AWS_SESSION_TOKEN"),
        )


def _get_environment_variable(*names: str) -> str | None:
    """Return the first non-empty value among the environment variables `names`, or None."""
    return next(filter(None, map(os.environ.get, names)), None)


@cache
def open_filesystem(config: ClientConfig) -> tuple[Any, str]:
    """Return the file system for `config`, and the path of its bucket or container in it."""
    from pyarrow import fs

    if config.scheme != "s3":
        return fs.FileSystem.from_uri(f"{config.scheme}://{config.authority}/")
    region = config.region or ("us-east-1" if config.endpoint else fs.resolve_s3_region(config.authority))
    filesystem = fs.S3FileSystem(
        access_key=config.access_key,
        secret_key=config.secret_key,
        session_token=config.session_token,
        region=region,
        endpoint_override=config.endpoint,
        allow_delayed_open=True,  # a small file takes one request instead of three
    )
    return filesystem, config.authority


def resolve_uri(config: ClientConfig, uri: str) -> tuple[Any, str]:
    """Return the file system for `config`, and the path of `uri` in it."""
    filesystem, root = open_filesystem(config)
    return filesystem, root.rstrip("/") + uri.partition(f"//{config.authority}")[2].rstrip("/")

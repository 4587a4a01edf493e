"""botocore clients under the user's own AWS configuration."""

import random
import time
from typing import Any

from torch_dedup.errors import SetupError

try:
    from botocore.config import Config
    from botocore.exceptions import BotoCoreError, ClientError
    from botocore.session import Session
    from urllib3.exceptions import HTTPError
except ImportError as error:
    raise SetupError("S3 and DynamoDB need botocore. Install the `aws` extra.") from error

__all__ = [
    "ATTEMPTS",
    "BROKEN_OFF",
    "BotoCoreError",
    "ClientError",
    "back_off",
    "call",
    "client",
    "code",
    "unreachable",
]

ATTEMPTS = 20  # Some minutes' worth.
_THROTTLED = ("ProvisionedThroughputExceededException", "RequestLimitExceeded", "ThrottlingException")
# What reading a body may raise. botocore lets urllib3's TLS errors through.
BROKEN_OFF = (BotoCoreError, HTTPError, OSError)
# botocore reads any web page as an answer with no fields, which would pass for an empty bucket.
_SURE_FIELDS = {"list_objects_v2": "IsTruncated", "head_object": "ETag", "describe_table": "Table"}


def client(service: str) -> Any:
    try:
        config = Config(
            max_pool_connections=64,
            # We compute and compare checksums ourselves, in the pass that hashes the content anyway.
            request_checksum_calculation="when_required",
            response_checksum_validation="when_required",
        )
        return Session().create_client(service, config=config)
    except (BotoCoreError, ValueError) as error:
        raise unreachable(service, error) from error


def call(client: Any, operation: str, parameters: dict[str, Any]) -> Any:
    """Waits out a busy server. botocore's own retries share a budget, which a busy job soon spends."""
    attempt = 0
    while True:
        try:
            answer = getattr(client, operation)(**parameters)
        except UnicodeEncodeError as error:
            raise SetupError(f"{error.object!r} is not UTF-8, as a name on AWS must be. Choose another.") from error
        except ClientError as error:
            status = error.response.get("ResponseMetadata", {}).get("HTTPStatusCode")
            attempt += 1
            if attempt == ATTEMPTS or not (status in (429, 500, 502, 503, 504) or code(error) in _THROTTLED):
                raise
        else:
            if operation in _SURE_FIELDS and _SURE_FIELDS[operation] not in answer:
                raise SetupError(
                    f"{client.meta.endpoint_url} does not answer as {client.meta.service_model.service_id} does. "
                    "Check AWS_ENDPOINT_URL."
                )
            return answer
        back_off(attempt)


def back_off(attempt: int) -> None:
    time.sleep(random.uniform(0, min(0.05 * 2**attempt, 20)))


def code(error: Any) -> str:
    return str(error.response.get("Error", {}).get("Code", ""))


def unreachable(what: str, error: Exception) -> SetupError:
    return SetupError(
        f"Cannot use {what}: {str(error).rstrip('.')}. Check the name, your AWS credentials, region and "
        "permissions, and AWS_ENDPOINT_URL."
    )

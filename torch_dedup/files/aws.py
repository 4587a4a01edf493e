"""boto3 clients under the user's own AWS configuration."""

import os
from typing import Any

from torch_dedup.errors import SetupError

try:
    import boto3
    import botocore.session
    from botocore.config import Config
    from botocore.exceptions import BotoCoreError, ClientError
except ImportError as error:
    raise SetupError("S3 and DynamoDB need boto3. Install the `aws` extra.") from error

__all__ = ["BotoCoreError", "ClientError", "client", "code", "unreachable"]


def client(service: str) -> Any:
    try:
        session = botocore.session.get_session()
        retries: dict[str, Any] = {}
        # Ride out throttling with jittered backoff, unless the user has chosen otherwise.
        for name, option, value in (
            ("retry_mode", "mode", "standard"),
            ("max_attempts", "total_max_attempts", 10),
        ):
            if f"AWS_{name.upper()}" not in os.environ and name not in session.get_scoped_config():
                retries[option] = value
        config = Config(
            retries=retries,
            max_pool_connections=64,
            # We compute and compare checksums ourselves, in the pass that hashes the content anyway.
            request_checksum_calculation="when_required",
            response_checksum_validation="when_required",
        )
        return boto3.Session(botocore_session=session).client(service, config=config)
    except (BotoCoreError, ValueError) as error:
        raise unreachable(service, error) from error


def code(error: Any) -> str:
    return str(error.response.get("Error", {}).get("Code", ""))


def unreachable(what: str, error: Exception) -> SetupError:
    return SetupError(
        f"Cannot use {what}: {str(error).rstrip('.')}. Check the name, your AWS credentials, region and "
        "permissions, and AWS_ENDPOINT_URL."
    )

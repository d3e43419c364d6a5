"""Whether Python, on the driver and in tasks, may access a path without Spark's connectors."""

import logging
import os
import re
from collections.abc import Mapping
from functools import lru_cache

from prs_spark.errors import InputError
from prs_spark.formats.files import is_remote
from prs_spark.formats.filesystems import ClientConfig
from prs_spark.runtime.executor import Executor
from prs_spark.store.file_store import FileStore, ObjectStore

logger = logging.getLogger(__name__)

# By scheme, the Hadoop settings that change a connector's endpoint, identity or encryption.
_S3_SETTINGS = (
    r"fs\.s3[an]?\.(bucket\.{bucket}\.)?(endpoint$|access\.key|secret\.key|session\.token|aws\.credentials|aws[AS]"
    r"|assumed\.role\.arn|accesspoint|access\.grants|delegation|encryption|server-side|server[S]|cse\.|enableServer"
    r"|acl\.|canned|proxy\.host|requester|signing|custom|security\.credential|s3\.client\.factory)"
)
_AZURE_SETTINGS = r"fs\.azure\.(account\.|sas\.|abfs\.endpoint|encryption\.)"
_ACCESS_SETTINGS = {
    "s3": _S3_SETTINGS,
    "gs": r"(fs\.gs|google\.cloud)\.(auth\.|storage\.root|encryption\.|requester\.|proxy\.|delegation\.)",
    "abfs": _AZURE_SETTINGS,
    "abfss": _AZURE_SETTINGS,
}
_KEYSTORE_SETTING = r"hadoop\.security\.credential\.provider\.path"
# Credential providers that pyarrow's and delta-rs's default chains also have.
_DEFAULT_PROVIDER = re.compile(
    r"[\w.]+\.(Default|Environment|InstanceProfile|IAMInstance|(EC2)?Container|WebIdentity|Simple|Temporary)\w+"
)
_AMAZON_ENDPOINT = re.compile(r"(https://)?s3([.-](?!fips)[a-z0-9-]+)?\.amazonaws\.com")
_is_listable_by_store: dict[ObjectStore, bool] = {}


def allows_direct_io(executor: Executor) -> bool:
    """Return whether the setting `spark.prs.directIO` permits the Arrow backend."""
    return executor.get_spark_conf("spark.prs.directIO", "true").lower() == "true"


def find_store(executor: Executor, path: str) -> FileStore | None:
    """Return the store through which the driver and all tasks access `path`, or None if only Spark can."""
    if not is_remote(path):
        return FileStore() if executor.has_shared_mounts else None
    config = ClientConfig.from_uri(path)
    if config.scheme not in _ACCESS_SETTINGS or not allows_direct_io(executor):
        return None
    store = ObjectStore(config)
    if not executor.spark_version:
        return store
    # A Connect server's settings are unknown, and Databricks grants access only to its own connectors.
    if not hasattr(executor.spark, "sparkContext") or "DATABRICKS_RUNTIME_VERSION" in os.environ:
        return None
    if setting_keys := _read_spark_only_settings(executor, config):
        logger.debug("Only Spark has the settings %s for %s", ", ".join(setting_keys), path)
        return None
    return store if _can_list(store, path) else None


def find_spark_only_settings(config: ClientConfig, hadoop_settings: Mapping[str, str]) -> list[str]:
    """Return the keys of `hadoop_settings` that make Spark access the store differently from `config`."""
    pattern = re.compile(_build_settings_pattern(config))
    return sorted(
        key
        for key, value in hadoop_settings.items()
        if pattern.match(key) and not _has_equivalent(config, key, value.strip())
    )


def _has_equivalent(config: ClientConfig, key: str, value: str) -> bool:
    """Return whether the Hadoop setting `key` = `value` is disabled, or has the same effect as `config`."""
    if value in ("", "false"):
        return True
    if key.endswith(".aws.credentials.provider"):
        return all(_DEFAULT_PROVIDER.fullmatch(name.strip()) for name in value.split(","))
    if config.scheme == "s3" and key.endswith(".endpoint"):
        if config.endpoint:
            return value.rstrip("/") == config.endpoint.rstrip("/")
        return bool(_AMAZON_ENDPOINT.fullmatch(value))
    # Spark copies these from the driver's environment.
    credentials = {
        "access.key": config.access_key,
        "secret.key": config.secret_key,
        "session.token": config.session_token,
        "awsAccessKeyId": config.access_key,
        "awsSecretAccessKey": config.secret_key,
    }
    return any(key.endswith(f".{name}") and value == credential for name, credential in credentials.items())


def _build_settings_pattern(config: ClientConfig) -> str:
    """Return a regular expression for the Hadoop keys that affect access to the store of `config`."""
    connector_pattern = _ACCESS_SETTINGS[config.scheme].format(bucket=re.escape(config.authority))
    return f"^({connector_pattern}|{_KEYSTORE_SETTING})"


@lru_cache(maxsize=16)  # each command has its own executor, so a changed setting applies to the next
def _read_spark_only_settings(executor: Executor, config: ClientConfig) -> list[str]:
    """Apply `find_spark_only_settings` to the session's Hadoop settings, except Hadoop's defaults."""
    hadoop_conf = executor.spark._jsparkSession.sessionState().newHadoopConf()
    settings = dict(hadoop_conf.getValByRegex(_build_settings_pattern(config)))
    return [
        key
        for key in find_spark_only_settings(config, settings)
        if list(hadoop_conf.getPropertySources(key) or ())[-1:] != ["core-default.xml"]
    ]


def _can_list(store: ObjectStore, path: str) -> bool:
    """Return whether Python has credentials: a platform may grant them to Spark's connector alone."""
    if store not in _is_listable_by_store:
        try:
            store.list_directory(f"{path.rstrip('/')}/manifest")
            _is_listable_by_store[store] = True
        except InputError as error:
            logger.info("Python cannot list %s, so Spark accesses that store: %s", path, error.__cause__)
            _is_listable_by_store[store] = False
    return _is_listable_by_store[store]

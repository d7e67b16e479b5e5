"""The log's formats and their verifiers. Nothing here touches a vault."""

"""One class per dataset type, with its tables, its typed metadata and its read methods."""

"""Declaration and validation of commands' arguments, and the import of files that replace datasets."""

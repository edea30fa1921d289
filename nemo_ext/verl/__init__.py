"""The rewards that recipes imported from verl name. The importer is `nemo_ext.importers.verl`."""

"""The rewards that recipes imported from NeMo-RL name. The importer is `nemo_ext.importers.nemo_rl`."""

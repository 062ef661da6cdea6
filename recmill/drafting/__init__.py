"""`recmill init`: drafts a pipeline file, from a sample of data or from a TorchEasyRec configuration."""

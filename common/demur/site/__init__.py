"""The service beside a PACS: its DICOM node, ledger and sender, and a bundle's life from shadow to live and back."""

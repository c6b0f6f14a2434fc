"""The MONAI Deploy app, and its packaging. Only `application` imports the SDK."""

"""What libraries built on PopXL use to look inside its graphs."""

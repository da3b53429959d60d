"""What a kernel computes, and how shapes and strides become loops. Nothing here knows a device or an array library."""

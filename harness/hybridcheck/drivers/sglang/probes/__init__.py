"""What watches SGLang through its private names, and acts for some steps of a schedule."""

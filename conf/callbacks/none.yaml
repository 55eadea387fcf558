# No Lightning callbacks but the method's own.

"""The sendmail command, with `mailq`, `newaliases` and its spool."""

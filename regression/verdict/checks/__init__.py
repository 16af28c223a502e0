"""The checks that the judge makes of a run. Each adds what it finds to the findings."""

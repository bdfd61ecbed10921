"""From a job to its candidates, the selection and the reasons."""

"""The add-ons that come with elasticrl. They use nothing that an outside one could not."""

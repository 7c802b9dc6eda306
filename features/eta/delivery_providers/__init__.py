"""What `delivery-eta` adds to the pickup's features. Each module here lists its feature providers in `PROVIDERS`."""

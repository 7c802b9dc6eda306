"""The `delivery-eta` model: the time until an order is delivered."""

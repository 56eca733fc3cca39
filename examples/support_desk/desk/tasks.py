"""A task that the project had already."""

import os
import time

from celery import shared_task

from desk.models import Order, Refund


@shared_task
def refund(order_id: int) -> str:
    """Pay an order back in full."""
    order = Order.objects.get(id=order_id)
    Refund.objects.create(order=order, amount=order.price)
    time.sleep(float(os.environ.get("DESK_BANK_SECONDS", 0)))  # Stands for the bank's confirmation.
    return f"Refunded {order.price}"

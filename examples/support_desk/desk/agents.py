from django.db import transaction

from celeriac import Celeriac, Context, Run
from desk import celery, tasks
from desk.models import Order, Ticket

app = Celeriac("desk", celery=celery.app)


@app.tool(read_only=True)
def look_up(order_id: int, context: Context) -> dict:
    """One of this customer's orders, with its refunds."""
    order = Order.objects.get(id=order_id, customer=context.data["customer"])
    return {"item": order.item, "price": order.price, "refunds": order.refund_set.count()}


# Neither read_only nor idempotent, so it never runs again after a crash.
app.tool(tasks.refund, approval=True, key="order_id")

support = app.agent(
    "support",
    tools=[look_up, tasks.refund],
    system=(
        "Help the customer. Look an order up before you refund it, and again if a refund's "
        "outcome is unknown."
    ),
)


@transaction.atomic
def open_ticket(customer: str, text: str) -> Run[str]:
    ticket = Ticket.objects.create(customer=customer, text=text)
    return support.start_on_commit(text, id=f"ticket-{ticket.id}", context={"customer": customer})

from django.db import models


class Order(models.Model):
    customer = models.CharField(max_length=100)
    item = models.CharField(max_length=100)
    price = models.DecimalField(max_digits=8, decimal_places=2)


class Refund(models.Model):
    order = models.ForeignKey(Order, on_delete=models.PROTECT)
    amount = models.DecimalField(max_digits=8, decimal_places=2)


class Ticket(models.Model):
    customer = models.CharField(max_length=100)
    text = models.TextField()

// Flower's Tasks tab takes no search in its address. With this, ?run=ID lists that run's tasks.
jQuery(() => {
  const run = new URLSearchParams(location.search).get("run");
  if (run && document.getElementById("tasks-table")) {
    jQuery("#tasks-table").DataTable().search(`kwargs:run=${run}`).draw();
  }
});

from tests.support.viewer import post


def test_ctl(desk):
    assert "No server of yours" in desk.home.error("ctl", "status")
    one, two = desk.host(), desk.home.serve()
    assert "Add a port" in desk.home.error("ctl", "shutdown")
    assert desk.home.json("ctl", "status", one.port)["pid"] == one.process.pid
    desk.home.ok("ctl", "shutdown", two.port)
    assert two.process.wait(10) == 0
    desk.home.ok("ctl", "reload")
    desk.home.config.write_text("{")
    assert "not valid JSON" in desk.home.error("ctl", "reload")
    assert post(one, "Hi").json().get("error") is None

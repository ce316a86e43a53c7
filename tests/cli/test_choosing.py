"""What a name that was typed by hand leads to."""


def test_a_model_goes_to_the_provider_that_its_name_begins_with(desk, mock, other_mock):
    desk.ok("provider", "add", "west", "openai", "--api-base", f"{other_mock.url}/v1")
    for flag in ("-m", "-p"):
        other_mock.reset()
        desk.ok(flag, "west/m2", "-e", "Hi")
        assert (other_mock.last.body["model"], mock.requests) == ("m2", [])


def test_a_slip_is_not_sent_to_the_alias_for_other_names_which_goes_with_its_reason(yard, mock):
    yard.home.key("ada")
    yard.ok("provider", "add", "west", "openai", "--api-base", mock.url)
    yard.open()
    assert "Unknown provider" in yard.error("lane", "run", "work", "Go", "--model", "wset/m2")
    yard.ok("provider", "remove", "west")
    assert "*" not in yard.home.config.read_text()


def test_a_saved_cli_provider_finds_the_running_server(desk):
    desk.host()
    desk.ok("provider", "add", "there", "cli")
    assert "Hello there" in desk.ok("-p", "there", "-e", "Hi")


def test_a_capital_m_is_not_taken_for_minutes(home):
    assert "minutes or months" in home.error("session", "remove", "--older-than", "6M")

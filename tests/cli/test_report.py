"""`relay report`."""


def test_a_table_json_and_csv_with_or_without_a_relay(relay, cli):
    relay.send(["ana@example.net", "unknown@example.net"])
    relay.settle()
    table = cli("report", "--since", "30d", "--by", "sender_domain,class")
    assert "50.00% !" in table.stdout and "Total" in table.stdout
    assert " UTC." in table.stderr
    relay.stop()
    (row,) = cli.rows("report", "--by", "class", "--sender-domain", "Example.com", "--until", "2999-01-01")
    assert (row["class"], row["accepted"], row["failed"]) == ("default", 2, 1)
    heading, line = cli("report", "--by", "cause", "--cause", "bad_mailbox", "--csv").stdout.splitlines()
    assert heading.startswith("cause,accepted,delivered,deferred,failed,")
    assert line.startswith("bad_mailbox,0,0,0,1,")


def test_no_mail_and_bad_options(relay, cli):
    assert "There was no such mail" in cli("report").stderr
    assert "'colour' is not one of" in cli("report", "--by", "day,colour", status=2).stderr
    assert "since: 'soon'" in cli("report", "--since", "soon", status=2).stderr
    assert "cause" in cli("report", "--cause", "fate", status=2).stderr

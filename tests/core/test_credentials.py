from datetime import timedelta

import pytest
from support import TWO_PURPOSES, edit_control, reopen, said, texts, use_policy, verified_events

from secure_memory import errors


def view(vault, role, **scope):
    return vault.acting_as(vault.credentials.create("acme", role, **scope).token)


def test_an_agent_is_held_to_its_tenant_purposes_and_user_and_refusals_are_logged(vault):
    vault.create_tenant("other")
    use_policy(vault, TWO_PURPOSES)
    agent = view(vault, "agent", purposes=["support"], user="zoë")
    agent.memory("acme", "zoë").add("s1", said("hello"))
    for tenant, user, purpose in [
        ("acme", "bob", None),
        ("acme", "zoë", "sales"),
        ("other", "zoë", None),
        ("no", "zoë", None),
    ]:
        with pytest.raises(errors.Forbidden):
            agent.memory(tenant, user, purpose=purpose).recall("hello")
    refusals = [event for event in verified_events(vault) if event["outcome"] == "forbidden"]
    assert [event["credential"] for event in refusals] == [agent._caller.id] * 4
    assert len(verified_events(vault, "other")) == 1


@pytest.mark.parametrize("role", ["agent", "dpo", "auditor", "operator"])
def test_no_credential_can_do_what_takes_the_keyring(vault, tmp_path, role):
    holder = view(vault, role)
    for call in (
        lambda: holder.credentials.create("acme", "agent"),
        lambda: holder.create_tenant("new"),
        lambda: holder.policies.set("acme", "starter"),
        lambda: holder.backups.create(tmp_path / "backup"),
        lambda: holder.backups.check(tmp_path / "backup"),
        lambda: holder.backups.drill(tmp_path / "backup"),
        holder.keys.move,
        holder.run_scheduled,
    ):
        with pytest.raises(errors.Forbidden):
            call()


def test_revocation_and_expiry_stop_handles_that_are_already_open(vault, travel):
    revoked, expiring = (vault.credentials.create("acme", "agent", lifetime=timedelta(days=n)) for n in (9, 1))
    with reopen(vault) as other:
        handles = [other.acting_as(credential.token).memory("acme", "alice") for credential in (revoked, expiring)]
        for handle in handles:
            handle.add("s1", said("hello"))
        vault.credentials.revoke("acme", revoked.id)
        travel(days=1)
        for handle in handles:
            with pytest.raises(errors.Unauthenticated):
                texts(handle)
    assert [(found.is_revoked, found.token) for found in vault.credentials.list("acme")] == [
        (False, None),
        (True, None),
    ]


def test_a_token_cannot_be_altered_nor_its_row_replaced(vault):
    narrow, wide = vault.credentials.create("acme", "agent", user="alice"), vault.credentials.create("acme", "dpo")
    for token in (
        narrow.token.rpartition("_")[0],
        narrow.token.rpartition("_")[0] + "_Ym9i",
        "",
        None,
        wide.token + "\n",
    ):
        with pytest.raises(errors.Unauthenticated):
            vault.acting_as(token)
    edit_control(vault, "UPDATE sealed_rows SET sealed = (SELECT sealed FROM sealed_rows WHERE id = ?)", wide.id)
    with pytest.raises(errors.ControlDamaged):
        vault.acting_as(narrow.token)


def test_reads_are_logged_with_the_items_that_they_released(vault, memory):
    from secure_memory._core.control.log import Log

    memory.add_many("s1", [said("apple"), said("birch")])
    memory.add("s2", said("cedar"))
    memory.recall("cedar")
    memory.messages("s1")
    with vault._control.database.read() as sql:
        [opened] = vault._gate._pool._idle.values()
        about = list(Log(sql, opened.row.tenant).about(opened.secrets.audit_key))
    assert [(event["action"], private.get("read")) for event, private in about[2:]] == [
        ("recall", [[3, 3]]),
        ("message.list", [[1, 2]]),
    ]

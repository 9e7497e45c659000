use dinfer_core::error::Code::{self, PermissionDenied, Unauthenticated};
use dinfer_core::server::access::Access;

/// Of a health check, an inference and a load.
fn refusals(token: Option<&str>, control_token: Option<&str>, header: &str) -> [Option<Code>; 3] {
    let access = Access { token: token.map(String::from), control_token: control_token.map(String::from) };
    ["ServerLive", "ModelInfer", "RepositoryModelLoad"].map(|name| {
        let refusal = |call: &str| access.check(call, header.as_bytes()).err().map(|error| error.code);
        assert_eq!(refusal(name), refusal(&format!("/inference.GRPCInferenceService/{name}")));
        refusal(name)
    })
}

#[test]
fn each_call_needs_its_own_token() {
    assert_eq!(refusals(None, None, ""), [None; 3]);
    assert_eq!(refusals(Some("use"), None, "bearer use"), [None; 3]);
    assert_eq!(refusals(Some("use"), Some("rule"), "Bearer rule"), [None; 3]);
    assert_eq!(refusals(Some("use"), Some("rule"), "Bearer use"), [None, None, Some(PermissionDenied)]);
    assert_eq!(refusals(None, Some("rule"), ""), [None, None, Some(Unauthenticated)]);
}

#[test]
fn a_token_that_is_nearly_right_is_wrong() {
    for header in
        ["", "use", "Bearer", "Bearer ", "Bearer us", "Bearer used", "Bearer USE", "Digest use", "éééé"]
    {
        let expected = [None, Some(Unauthenticated), Some(Unauthenticated)];
        assert_eq!(refusals(Some("use"), Some("rule"), header), expected, "{header}");
    }
}

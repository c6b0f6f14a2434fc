// node provider.mjs PORT REDIRECT_URI: a hospital's OpenID Connect provider on the loopback, which takes any password.

import Provider from "oidc-provider";

const [port, redirectUri] = process.argv.slice(2);
const groups = { ames: ["staff", "radiology"], porter: ["staff"] };
const provider = new Provider(`http://127.0.0.1:${port}`, {
  clients: [{ client_id: "demur", client_secret: "a secret", redirect_uris: [redirectUri] }],
  claims: { openid: ["sub"], profile: ["preferred_username", "groups"], email: ["email"] },
  pkce: { required: () => true },
  findAccount: (_, sub) => ({ accountId: sub, claims: () => ({ sub, preferred_username: sub, groups: groups[sub] }) }),
});
provider.listen(Number(port), "127.0.0.1", () => console.log("listening"));

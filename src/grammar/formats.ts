/** Each pattern matches only valid values of its format, though not all of them. */

const HEX = "[0-9a-fA-F]";
const LEAP_YEAR = "(\\d\\d(0[48]|[2468][048]|[13579][26])|([02468][048]|[13579][26])00)";
const MONTH_DAY = "((0[1-9]|1[0-2])-(0[1-9]|1\\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)";
const DATE = `(?!0000)(\\d{4}-${MONTH_DAY}|${LEAP_YEAR}-02-29)`;
const CLOCK = "([01]\\d|2[0-3]):[0-5]\\d";
const TIME = `${CLOCK}:[0-5]\\d(\\.\\d{1,9})?(Z|[+-]${CLOCK})`;
const COUNT = "\\d{1,6}";
const DURATION_TIME = `T(?=\\d)(${COUNT}H)?(${COUNT}M)?(${COUNT}S)?`;
const LABEL = "[a-zA-Z0-9]+(-[a-zA-Z0-9]+)*";
const DOMAIN = `(${LABEL}\\.)+[a-zA-Z]{2,}`;
const OCTET = "(25[0-5]|2[0-4]\\d|1\\d\\d|[1-9]?\\d)";
const GROUP = `${HEX}{1,4}`;
const URL_TEXT = `([\\w.~!$&'()*+,;=:@/-]|%${HEX}{2})*`;
const URL_PATH = `(/${URL_TEXT})?(\\?${URL_TEXT})?(#${URL_TEXT})?`;
const URL = `https?://(${DOMAIN}|localhost)(:[1-9]\\d{1,3})?${URL_PATH}`;

function uuid(version: string): string {
  return `${HEX}{8}-${HEX}{4}-${version}${HEX}{3}-[89abAB]${HEX}{3}-${HEX}{12}`;
}

export const FORMATS = new Map([
  ["date", DATE],
  ["time", TIME],
  ["date-time", `${DATE}T${TIME}`],
  ["duration", `P(${COUNT}W|(?!$)(${COUNT}Y)?(${COUNT}M)?(${COUNT}D)?(${DURATION_TIME})?)`],
  ["email", `[\\w+-]+(\\.[\\w+-]+)*@${DOMAIN}`],
  ["hostname", `(?=.{1,63}$)${LABEL}(\\.${LABEL})*`],
  ["ipv4", `${OCTET}(\\.${OCTET}){3}`],
  ["ipv6", `${GROUP}(:${GROUP}){7}|(${GROUP}(:${GROUP}){0,2})?::(${GROUP}(:${GROUP}){0,3})?`],
  ["uri", URL],
  ["uri-reference", `${URL}|(?!//)${URL_PATH}`],
  ["uuid", uuid("[1-8]")],
  ...["1", "3", "4", "5", "6", "7", "8"].map((version) => [`uuid${version}`, uuid(version)] as const),
]);

/** These say how a string is used, and every string has them. */
export const FREE_FORMATS = new Set(["password", "binary", "path", "file-path", "directory-path"]);
